"""Trains LoRA adapters by job.toml, kills the run, resumes it, and exports and tries the result."""

import argparse
import contextlib
import json
import subprocess
import sys
from pathlib import Path

import fsspec
import peft
import transformers

import stepwell as sw
from stepwell.cli import main as stepwell

HERE = Path(__file__).parent
RUNS = HERE.parents[1] / "runs"


def train_until_first_checkpoint(words: list[str], run: str) -> None:
    with subprocess.Popen([sys.executable, "-m", "stepwell", *words]) as process:
        ended = lambda: process.poll() is not None  # noqa: E731
        with contextlib.suppress(StopIteration):
            path = next(sw.checkpoints_iterator(run, timeout=1, timeout_fn=ended))
            print(f"Killing the run, which has saved {Path(path).name}")
        process.kill()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Options after these, such as --set, go to `stepwell train`.",
        allow_abbrev=False,
    )
    parser.add_argument("folder", type=Path, help="holds the files of Debian's fortunes")
    parser.add_argument("--base", default="distilbert/distilgpt2", help="a GPT-2, or its folder")
    parser.add_argument("--dir", default=str(RUNS / "lora"), help="a folder, or a URL")
    parser.add_argument("--out", default=str(RUNS / "lora-adapter"), help="a local folder")
    args, options = parser.parse_known_args(arguments)
    if not (args.folder / "wisdom").is_file():
        parser.error(f"{args.folder} has no wisdom. Debian puts it in /usr/share/games/fortunes.")
    base = str(Path(args.base).absolute()) if Path(args.base).is_dir() else args.base
    settings = {"data.arguments.folder": str(args.folder.absolute())}
    settings |= {"data.arguments.base": base, "model.arguments.base": base}
    words = ["train", str(HERE), "--dir", args.dir, *options]
    words += [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]

    train_until_first_checkpoint(words, args.dir)
    stepwell(words, standalone_mode=False)
    files, checkpoint = fsspec.url_to_fs(sw.latest_checkpoint(args.dir))
    print(f"A checkpoint has {files.du(checkpoint) / 1e6:.2f} MB")

    stepwell(["export", args.dir, args.out, "--force"], standalone_mode=False)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(args.out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    prompt = tokenizer("A wise man", return_tensors="pt")
    ids = model.generate(
        **prompt, max_new_tokens=16, repetition_penalty=1.3, pad_token_id=tokenizer.eos_token_id
    )
    print(tokenizer.decode(ids[0], skip_special_tokens=True))


if __name__ == "__main__":
    main()
