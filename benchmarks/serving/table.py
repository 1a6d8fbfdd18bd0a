"""The figures, as text."""

HEADINGS = (
    f"{'':26}{'requests/s':>11}{'spread':>8}{'p50 ms':>9}{'p99 ms':>9}{'checked':>11}"
    "   cores: server (its busiest process), generator"
)


def figures(label, result):
    """The spread is from the slowest run to the fastest, as a share of the median."""
    if result["faults"]:
        return f"  {label:24}{'failed':>11}"
    rates = [run["requests_per_s"] for run in result["runs"]]
    spread = (max(rates) - min(rates)) / result["requests_per_s"]
    text = "  {0:24}{requests_per_s:11,.0f}{1:8.0%}{p50_ms:9.2f}{p99_ms:9.2f}{checked:11,}"
    text += "   {server_cores:4.1f} ({busiest_process:.1f}), {generator_cores:.1f}"
    warning = ", which may be the limit" * result["generator_full"]
    return text.format(label, spread, **result) + warning


def ratio(row, label, result):
    text = f"  {label}: {result['ratio']:.2f}x Triton, with {result['p99_ratio']:.2f}x its p99"
    if "met" in result:
        text += f". The target is {row.aim}: {'met' if result['met'] else 'MISSED'}"
    return text
