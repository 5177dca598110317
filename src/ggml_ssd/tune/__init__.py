"""From how many tokens our projections beat the host's: `search` finds out, and `store` tells the backend."""
