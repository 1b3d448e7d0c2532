"""A module for each library that diskreplay works with. Each needs its extra."""
