"""The reference back end: plain torch formulas, on any device."""
