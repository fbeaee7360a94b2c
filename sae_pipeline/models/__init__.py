"""Language, vision, diffusion and users' models behind one interface, and hooks into them."""
