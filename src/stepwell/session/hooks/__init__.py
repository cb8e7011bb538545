"""The built-in hooks. Their public home is `stepwell.hooks`."""

from stepwell._moved import alias_modules

alias_modules(__name__, {"_watching": "_best_value"})
