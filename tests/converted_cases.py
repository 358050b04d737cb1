"""Converted directories, as FunASR's users load them."""

import torch
from funasr import AutoModel


def auto_model(directory, **options):
    offline = {"disable_update": True, "disable_pbar": True, "device": "cpu"}
    return AutoModel(model=str(directory), ncpu=torch.get_num_threads(), **offline, **options)


def generated_texts(auto, source, **options):
    return [result["text"] for result in auto.generate(source, **options)]
