"""The training recipes: one pipeline around ESPnet, to which a corpus adds only its YAML."""

from enum import IntEnum

Stage = IntEnum(
    "Stage", "download prepare tokens statistics train finetune average decode score pack upload"
)
