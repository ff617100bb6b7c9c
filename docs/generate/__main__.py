from docs.generate import PAGES, ROOT

for name, generate in PAGES.items():
    path = ROOT / name
    old = path.read_text(encoding="utf-8") if path.exists() else ""
    if (new := generate(old)) != old:
        path.write_text(new, encoding="utf-8")
        print(f"Rewrote {name}")
