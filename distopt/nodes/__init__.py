"""`node-es`: offsets to a layer's outputs are the agents, and each example's loss credits them."""
