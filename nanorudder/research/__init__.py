"""The research variants of the world model. The main path needs none of them."""
