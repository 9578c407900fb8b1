"""AlphaGo Zero (Silver et al., 2017)."""
