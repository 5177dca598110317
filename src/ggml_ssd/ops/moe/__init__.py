"""A mixture of experts: the rules router, experts and skinny_experts. They run only in a host."""
