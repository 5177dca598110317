"""The product of a weight matrix and activations: the rules projection and skinny. They run only in a host."""
