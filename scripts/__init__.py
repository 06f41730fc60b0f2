"""Development scripts. This file keeps an installed package named `scripts` from shadowing the directory."""
