"""Making native datasets: `pack` from graphs and image files, and `variant` from another variant."""
