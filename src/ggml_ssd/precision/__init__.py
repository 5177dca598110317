"""How far a scan is from the exact one: the float64 reference, the bounds, and the studies that use them."""
