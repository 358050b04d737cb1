"""The integration with ESPnet and FunASR.

`hook` runs at every Python start-up, and a toolkit's `adapter` in every program that imports that
toolkit. The other modules are imported only once a program names our encoder or layer type.
Each Python start-up imports this file, so keep it empty.
"""
