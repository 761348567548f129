"""The flags of `vllm serve`, each of which is refused with what to use in its place."""

from __future__ import annotations

import argparse

_ONE_GPU = "one process runs on one GPU, and Ray Serve runs more: see docs/scaling.md"
_ALWAYS = "leave it out: that is always on"
_ADVICE = {
    "--max-model-len": "use --max-context",
    "--max-num-seqs": "use --max-streams",
    "--served-model-name": "use --model-name",
    "--api-key": "set OMNI_API_KEY, since other users can read a command line",
    "--quantization -q": "use --quantize; a quantised checkpoint needs no flag",
    "--gpu-memory-utilization --kv-cache-memory-bytes --num-gpu-blocks-override": "use --cache-tokens",
    "--swap-space --kv-offloading-size": "use --host-cache-bytes",
    "--enable-lora --lora-modules": "use --adapter",
    "--enforce-eager": "use --kernels torch",
    "--chat-template": "use --tokenizer, with a model or folder that has the template",
    "--allowed-local-media-path": "use --allow-media-folder",
    "--allowed-media-domains": "use --allow-media-network or --no-media-urls",
    "--allowed-origins": "use --allow-origin",
    "--limit-mm-per-prompt": "use --max-media-bytes, or --no-enable-vision",
    "--uvicorn-log-level --disable-log-requests --disable-uvicorn-access-log": "use --log-level",
    "--shutdown-timeout": "use --drain-seconds",
    "--deploy-config --stage-configs-path": "use --config",
    "--download-dir": "set HF_HOME",
    "--no-enable-prefix-caching": "give requests a cache_salt of their own",
    "--ssl-keyfile --ssl-certfile": "put a proxy in front for TLS",
    "--tensor-parallel-size -tp --pipeline-parallel-size -pp --data-parallel-size -dp": _ONE_GPU,
    "--omni --enable-prefix-caching --enable-chunked-prefill --enable-request-id-headers": _ALWAYS,
    "--enable-auto-tool-choice --tool-call-parser --reasoning-parser": _ALWAYS,
    "--max-num-batched-tokens": "leave it out: the scheduler sizes its own steps",
    "--trust-remote-code": "leave it out: no code from a checkpoint is run",
}


class _Refuse(argparse.Action):
    """Never shows the flag's value, which may be a key."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: object, flag: str | None = None
    ) -> None:
        parser.exit(2, f"{parser.prog}: error: {flag} is vLLM's; {self.const}\n")


def refuse_vllm_flags(parser: argparse.ArgumentParser) -> None:
    for group, advice in _ADVICE.items():
        flags = group.split()
        underscored = [f"--{flag[2:].replace('-', '_')}" for flag in flags if "-" in flag[2:]]  # vLLM takes both
        hidden = argparse.SUPPRESS
        parser.add_argument(*flags, *underscored, action=_Refuse, nargs="*", const=advice, default=hidden, help=hidden)
