"""The two sides of a round, site and coordinator, with no Flower in them."""
