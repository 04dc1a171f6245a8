"""Turns results, by workload and engine, into a table and a chart."""

import statistics
from pathlib import Path

HEADLINE_WORKLOADS = ("instruct", "fewshot", "rollout")
_COLOURS = {
    "jaxgen": "#1a6fdf",
    "vllm": "#e08a1e",
    "vllm-float32": "#e8b06a",
    "transformers": "#8a8f98",
    "ctranslate2": "#c3c7cd",
}


def format_table(results: dict[str, dict[str, dict]]) -> str:
    lines = [
        "| workload | engine | first call, s | against jaxgen | repeated, s | tokens in | tokens out "
        "| peak GB | XLA compile s |",
        "|---|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for workload, engines in results.items():
        baseline_seconds = engines.get("jaxgen", {}).get("seconds")
        for engine, result in engines.items():
            cells = [
                (result["seconds"], ".2f"),
                (baseline_seconds and result["seconds"] / baseline_seconds, ".2f"),
                (result.get("repeated_seconds"), ".2f"),
                *((count, ",") for count in result["tokens"]),
                (result.get("peak_bytes", 0) / 1e9, ".1f"),
                (result.get("compile_seconds"), ".0f"),
            ]
            figures = " | ".join(format(value, style) if value else "" for value, style in cells)
            lines.append(f"| {workload} | {engine} | {figures} |")
    times = [
        {engine: result["seconds"] for engine, result in results.get(name, {}).items()}
        for name in HEADLINE_WORKLOADS
    ]
    peers = [
        [seconds for engine, seconds in by_engine.items() if engine.startswith("vllm")] for by_engine in times
    ]
    for interface in ("jaxgen", "jaxgen-run"):
        if all(peers) and all(interface in by_engine for by_engine in times):
            mean = statistics.geometric_mean(
                min(peer) / by_engine[interface] for peer, by_engine in zip(peers, times, strict=True)
            )
            lines.append(f"\n{interface} against vLLM in its faster dtype, geometric mean: {mean:.2f}")
    return "\n".join(lines)


def draw_chart(results: dict[str, dict[str, dict]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    column_count = min(len(results), 3)
    row_count = -(-len(results) // column_count)
    figure, panels = plt.subplots(
        row_count,
        column_count,
        figsize=(3.4 * column_count, 1.5 * row_count),
        layout="constrained",
        squeeze=False,
    )
    for panel in panels.flat:
        panel.set_frame_on(False)
        panel.set(xticks=[], yticks=[])
    for panel, (workload, engines) in zip(panels.flat, results.items(), strict=False):
        engine_names = [engine for engine in reversed(_COLOURS) if engine in engines]
        bars = panel.barh(
            range(len(engine_names)),
            [engines[name]["seconds"] for name in engine_names],
            color=[_COLOURS[name] for name in engine_names],
        )
        panel.bar_label(bars, fmt="%.1f s", padding=3)
        panel.set_yticks(range(len(engine_names)), engine_names)
        panel.tick_params(length=0)
        panel.margins(x=0.3)
        panel.set_title(workload, loc="left", fontweight="bold")
    figure.savefig(path, metadata={"Date": None})
