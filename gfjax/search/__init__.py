"""The search for the cheapest format of each layer, on any model."""
