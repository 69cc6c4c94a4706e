"""From graph to plan: rewrites, precision, placement, sketches and the memory plan. It knows no backend by name."""
