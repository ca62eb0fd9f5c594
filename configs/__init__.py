"""The YAML recipes, installed as the package `jaxnmt_recipes`."""
