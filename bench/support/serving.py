"""A real `omni serve` process on loopback."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from bench.support.waiting import eventually


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    log: Path
    port: int
    key: str
    http: httpx.Client  # it sends the key

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def client(self, kind: Any = openai.OpenAI) -> Any:
        return kind(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0, timeout=60)

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def serving(
    *arguments: str, key: str = "", module: str = "runtime.cli", script: Path | None = None
) -> Iterator[Server]:
    program = [str(script)] if script else [sys.executable, "-m", module]
    command = [*program, "serve", "--port", "0", *arguments]
    with tempfile.NamedTemporaryFile() as output:
        log = Path(output.name)
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | {"OMNI_API_KEY": key})

        def ready() -> re.Match[str] | None:
            assert process.poll() is None, log.read_text()
            return re.search(r'ready at (http://\S*:(\d+))[\n"]', log.read_text())

        try:
            url, port = eventually(ready, 1800).groups()
            headers = {"authorization": f"Bearer {key}"} if key else {}
            with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as http:
                yield Server(process, log, int(port), key, http)
        finally:
            process.kill()
            process.wait()
