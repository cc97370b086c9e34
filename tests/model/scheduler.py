"""A scheduler that takes every step one at a time, as a yardstick for the one that skips between events."""

from collections import deque
from dataclasses import dataclass


@dataclass
class Request:
    at_s: float
    prompt: int
    answer: int
    computed: int = 0
    generated: int = 0
    admitted_s: float = 0
    first_s: float = 0
    ended_s: float = 0


def serve(requests, step_s, cap, budget):
    """`step_s` takes the batch, the cached tokens and the prompt tokens. Yields each step's end, time and figures."""
    coming, running, now = deque(requests), [], 0.0
    while coming or running:
        now = now if running else max(now, coming[0].at_s)
        decoding = [request for request in running if request.generated]
        room = budget - len(decoding)
        for request in running[len(decoding) :]:
            room -= _compute(request, room)
        while coming and coming[0].at_s <= now and room and len(running) < cap:
            running.append(coming.popleft())
            running[-1].admitted_s = now
            room -= _compute(running[-1], room)
        cached = sum(request.prompt + request.generated for request in running)
        took_s = step_s(len(decoding), cached, budget - len(decoding) - room)
        now += took_s
        yield now, took_s, len(decoding), len(running), cached
        for request in running:
            if request.computed == request.prompt:
                request.generated += 1
                request.first_s, request.ended_s = request.first_s or now, now
        running = [request for request in running if request.generated < request.answer]


def _compute(request, room):
    chunk = min(request.prompt - request.computed, room)
    request.computed += chunk
    return chunk
