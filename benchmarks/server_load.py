"""Load-tests its own server on loopback: `python -m benchmarks.server_load MODEL [CORPUS] [options of dondo serve]`.

Each client sends speech in real time over the Vosk websocket. A delay is from the end of a chunk to its text.
The tasks are:

- capacity: search for the most streams whose p95 delay is under one chunk.
- admission: the delay at the server's own stream limit, with twice as many clients, and during uploads.
- memory: the resident size of the processes over many connections.
"""

import argparse
import asyncio
import json
import math
import resource
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from openai import AsyncOpenAI
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed

from benchmarks.recordings import write_audio
from benchmarks.serving import Server, encode_config, encode_pcm, run_server
from dondo.audio.chunking import LEFT_CONTEXT_MS
from dondo.audio.decoding import SAMPLE_RATE
from dondo.data.readers import ReadOptions, read_corpus, select_split

SAMPLE_CORPUS = Path(__file__).parents[1] / "dondo" / "sample"
MESSAGE_S = 0.08  # As the web page sends.
MESSAGE_BYTES = round(2 * SAMPLE_RATE * MESSAGE_S)
WARMUP_S = LEFT_CONTEXT_MS / 1000  # Not measured, since a step is slowest once the left context is full.
MAX_DELAY_CHUNKS = 4  # A capacity trial ends early at this delay.
MAX_STREAMS = 4096
SEARCH_TOLERANCE = 0.05
UPLOAD_S = 600


class LoadResult(NamedTuple):
    refused_count: int
    delays_s: list[float]
    is_aborted: bool

    def get_delay_s(self, percentile: float) -> float:
        return math.inf if self.is_aborted or not self.delays_s else float(np.percentile(self.delays_s, percentile))

    def format_delays(self) -> str:
        return " | ".join(f"{1000 * self.get_delay_s(percentile):.0f}" for percentile in (50, 95, 100))


@dataclass
class LoadGenerator:
    url: str
    speech: np.ndarray
    chunk_s: float

    async def run_streams(self, stream_count: int, measured_s: float, max_delay_s: float = math.inf) -> LoadResult:
        """Run unsynchronized streams for `WARMUP_S + measured_s`, or until a delay exceeds `max_delay_s`."""
        rng, size = np.random.default_rng(0), round((WARMUP_S + measured_s) * SAMPLE_RATE)
        pcm = memoryview(encode_pcm(np.resize(self.speech, len(self.speech) + size)))
        delays_s: list[float] = []
        aborted = asyncio.Event()

        async def run_client(socket: ClientConnection, start_time: float, first_sample: int) -> bool:
            """Return whether the server accepted the stream."""
            audio, reply_count = pcm[2 * first_sample : 2 * (first_sample + size)], 0
            with suppress(ConnectionClosed):
                await socket.send(encode_config(sample_rate=SAMPLE_RATE))
                for offset in range(0, len(audio) - MESSAGE_BYTES + 1, MESSAGE_BYTES):
                    end_s = (reply_count + 1) * MESSAGE_S
                    await asyncio.sleep(start_time + end_s - time.perf_counter())
                    await socket.send(audio[offset : offset + MESSAGE_BYTES])
                    if "error" in json.loads(await socket.recv()):
                        break
                    reply_count += 1
                    delay_s = time.perf_counter() - start_time - end_s
                    if end_s > WARMUP_S and (end_s + 1e-6) % self.chunk_s < MESSAGE_S:  # It completed a chunk.
                        delays_s.append(delay_s)
                    if delay_s > max_delay_s:
                        aborted.set()
                    if aborted.is_set():
                        return True
                else:
                    return True
            if reply_count:
                raise RuntimeError("A stream was closed after it had been accepted.")
            return False

        sockets = [await connect(self.url, proxy=None, ping_interval=None) for _ in range(stream_count)]
        try:
            start_times = time.perf_counter() + rng.uniform(0, self.chunk_s, stream_count)
            first_samples = rng.integers(len(self.speech), size=stream_count)
            accepted = await asyncio.gather(*map(run_client, sockets, start_times, first_samples))
        finally:
            await asyncio.gather(*(socket.close() for socket in sockets))
        await asyncio.sleep(self.chunk_s)  # The server releases the slots.
        return LoadResult(accepted.count(False), delays_s, aborted.is_set())

    async def connect_and_disconnect(self, index: int, chunk_count: int = 1) -> None:
        """Send EOF, close in mid-stream, or abort the connection while a chunk is in flight, depending on `index`."""
        async with connect(self.url, proxy=None) as socket:
            await socket.send(encode_config(sample_rate=SAMPLE_RATE))
            await socket.send(encode_pcm(self.speech[: round(chunk_count * self.chunk_s * SAMPLE_RATE)]))
            if index % 3 == 2:
                socket.transport.abort()
                return
            if "error" in (reply := json.loads(await socket.recv())):
                raise RuntimeError(reply["error"])
            if index % 3:
                await socket.send('{"eof" : 1}')
                await socket.recv()


async def search_capacity(
    is_sustained: Callable[[int], Awaitable[bool]], stream_count: int, has_time: Callable[[], bool]
) -> tuple[int, int | None]:
    """Double `stream_count`, then bisect. Returns the most streams that passed, and the fewest that failed if any."""
    passed, failed = 0, None
    while stream_count > passed and has_time():
        if await is_sustained(stream_count):
            passed = stream_count
        else:
            failed = stream_count
        if failed is not None and failed - passed <= SEARCH_TOLERANCE * passed:
            break
        stream_count = min(2 * passed, MAX_STREAMS) if failed is None else (passed + failed) // 2
    return passed, failed


async def measure_capacity(generator: LoadGenerator, args: argparse.Namespace, deadline: float) -> None:
    measured_s = args.seconds or 4

    async def is_sustained(stream_count: int) -> bool:
        result = await generator.run_streams(stream_count, measured_s, MAX_DELAY_CHUNKS * generator.chunk_s)
        is_passed = not result.refused_count and result.get_delay_s(95) < generator.chunk_s
        print(f"| {stream_count} | {result.format_delays()} | {'yes' if is_passed else 'no'} |", flush=True)
        return is_passed

    await generator.connect_and_disconnect(1, chunk_count=3)  # Triggers the worker's lazy initialization.
    print("| Streams | Delay p50, ms | p95 | Max | Sustained |\n" + "|---" * 5 + "|")
    trial_s = WARMUP_S + measured_s + (MAX_DELAY_CHUNKS + 2) * generator.chunk_s
    passed, failed = await search_capacity(is_sustained, args.start, lambda: time.monotonic() + trial_s < deadline)
    upper_bound = f"{failed} were not" if failed else "no trial failed, so raise --start"
    print(f"\n{passed} streams were sustained at {1000 * generator.chunk_s:.0f} ms; {upper_bound}.")


async def measure_admission(
    generator: LoadGenerator, client: AsyncOpenAI, model: Any, args: argparse.Namespace
) -> None:
    async def upload_repeatedly() -> None:
        while True:
            await client.audio.transcriptions.create(file=recording, model=model.id, language=args.language)

    with tempfile.TemporaryDirectory() as directory:
        samples = np.resize(generator.speech, UPLOAD_S * SAMPLE_RATE)
        recording = write_audio(Path(directory, "upload.flac"), samples).read_bytes()
    print("| Load | Clients | Refused | Delay p50, ms | p95 | Max |\n" + "|---" * 6 + "|")
    for name, multiple, is_uploading in (("Its limit", 1, False), ("Twice that", 2, False), ("With uploads", 1, True)):
        async with asyncio.TaskGroup() as tasks:
            uploads = tasks.create_task(upload_repeatedly() if is_uploading else asyncio.sleep(0))
            result = await generator.run_streams(multiple * model.max_streams, args.seconds or 25)
            uploads.cancel()
        print(f"| {name} | {multiple * model.max_streams} | {result.refused_count} | {result.format_delays()} |")


async def measure_memory(generator: LoadGenerator, process_ids: tuple[int, int], connection_count: int) -> None:
    print("| Connections | Server, MB | Worker, MB |\n|---|---|---|")
    for index in range(connection_count + 1):
        if index % max(1, connection_count // 4) == 0:
            sizes = (f"{psutil.Process(process_id).memory_info().rss / 1e6:.0f}" for process_id in process_ids)
            print(f"| {index} | {' | '.join(sizes)} |", flush=True)
        await generator.connect_and_disconnect(index)


async def run_task(server: Server, speech: np.ndarray, args: argparse.Namespace, deadline: float) -> None:
    async with AsyncOpenAI(base_url=f"{server.url}/v1", api_key=server.token, max_retries=0) as client:
        model: Any = (await client.models.list()).data[0]
        generator = LoadGenerator(server.get_stream_url(language=args.language), speech, model.chunk_ms / 1000)
        if args.task == "capacity":
            await measure_capacity(generator, args, deadline)
        elif args.task == "admission":
            await measure_admission(generator, client, model, args)
        else:
            await measure_memory(generator, (server.process.pid, server.get_worker_pid(model.id)), args.connections)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("corpus", nargs="?", default=str(SAMPLE_CORPUS), help="its dev split is the speech")
    parser.add_argument("--task", choices=("capacity", "admission", "memory"), default="capacity")
    parser.add_argument("--language", default="swh")
    parser.add_argument("--source", type=Path, help="another checkout of dondo, whose server is measured")
    parser.add_argument("--seconds", type=float, help="measured in each load: 4 for capacity, 25 for admission")
    parser.add_argument("--start", type=int, default=16, help="streams in the first capacity trial")
    parser.add_argument("--time-limit-s", type=float, default=105, help="of the capacity task, with the server's start")
    parser.add_argument("--connections", type=int, default=1000, help="of the memory task")
    args, serve_options = parser.parse_known_args()
    deadline = time.monotonic() + args.time_limit_s
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError):  # macOS rejects an unlimited soft limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    rows = select_split(read_corpus([args.corpus], ReadOptions(languages=[args.language])), "dev", args.corpus)
    speech = np.concatenate([row.decode().samples for row in rows])
    if args.task != "admission":
        serve_options += ["--max-streams", str(MAX_STREAMS)]
    # PYTHONSAFEPATH keeps the working directory, which contains this checkout, off the server's `sys.path`.
    environment = {"PYTHONPATH": str(args.source.resolve()), "PYTHONSAFEPATH": "1"} if args.source else {}
    if args.source and not (args.source / "dondo" / "serving").is_dir():
        parser.error(f"--source ({args.source}) has no dondo/serving directory.")
    with (
        tempfile.TemporaryDirectory() as directory,
        run_server(Path(directory, "log"), args.model, *serve_options, environment=environment) as server,
    ):
        asyncio.run(run_task(server, speech, args, deadline))


if __name__ == "__main__":
    main()
