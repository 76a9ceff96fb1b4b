"""A tiny checkpoint of each family that converts. Each module here has its `RECIPES`, by name."""

import importlib
import pkgutil

RECIPES = {
    name: recipe
    for module in pkgutil.iter_modules(__path__)
    for name, recipe in importlib.import_module(f"{__name__}.{module.name}").RECIPES.items()
}
