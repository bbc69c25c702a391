"""MiniLM's tokenizer file. It is kept in a package, so that a bundle takes it along."""

import os
import shutil
from pathlib import Path

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TOKENIZER = Path(__file__).with_name("tokenizer.json")

if not TOKENIZER.exists():  # only on the first use of a clone
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download

    partial = TOKENIZER.with_name(f".{os.getpid()}.partial")
    shutil.copyfile(hf_hub_download(REPOSITORY, TOKENIZER.name), partial)
    partial.replace(TOKENIZER)
