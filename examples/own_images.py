"""Your own model on a folder of images, with a subfolder a class. Without one, it draws shapes.

python examples/own_images.py [--quick] [--folder PICTURES --classes N]
"""

import argparse
import random
import tempfile
from pathlib import Path

import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import nn

import distopt


class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 16, 3)
        self.dense = nn.Linear(16 * 4 * 4, classes)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        return self.dense(x.view(len(x), -1))


def draw_shapes(folder, count):
    rng = random.Random(0)
    for shape in ("ellipse", "line", "rectangle"):
        (folder / shape).mkdir(parents=True)
        for number in range(count):
            size = rng.randint(24, 48)
            image = Image.new("RGB", (size, size))
            box = [size * rng.uniform(low, low + 0.2) for low in (0.05, 0.05, 0.75, 0.75)]
            colour = tuple(rng.randint(120, 255) for _ in range(3))
            getattr(ImageDraw.Draw(image), shape)(box, fill=colour)
            image.save(folder / shape / f"{number}.png")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seconds, without Ray")
parser.add_argument("--folder", type=Path)
parser.add_argument("--classes", type=int, default=3)
options = parser.parse_args()

settings = {"seconds": 1, "actors": 0, "progress": False} if options.quick else {"seconds": 10}
with tempfile.TemporaryDirectory() as scratch:
    pictures, out = options.folder or Path(scratch, "shapes"), Path(scratch, "run")
    if not options.folder:
        draw_shapes(pictures, 60 if options.quick else 300)
    model = Net(options.classes)
    result = distopt.fit(model, pictures, image_shape=(3, 24, 24), out=out, **settings)
    print(f"validation accuracy {result.val_accuracy:.1%}")
    first = distopt.predict(out, pictures, model=model)[0]
    print(f"{Path(first['input']).relative_to(pictures)} is taken for: {first['class']}")
