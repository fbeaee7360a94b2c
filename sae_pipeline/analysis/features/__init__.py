"""Features as data: their statistics and examples, and which is which from one version of an SAE to the next."""
