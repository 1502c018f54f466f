"""The six callbacks, and the parts that belong to them."""
