"""MIG layouts: what is wished, how a change is made, and what makes a layout last."""
