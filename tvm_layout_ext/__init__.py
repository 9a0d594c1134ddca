"""Layout and precision conversion for Apache TVM's Relax."""

from .plugin import install, layout_rule, status, stock, uninstall

install()
