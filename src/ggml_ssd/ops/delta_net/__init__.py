"""The gated delta rule, and the mixer around it."""
