"""Recipes, and the compilers that make object files and cubins of them."""
