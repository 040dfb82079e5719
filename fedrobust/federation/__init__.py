"""The life cycle of sites and their coordinator, with no Flower in it."""
