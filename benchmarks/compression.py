"""The figures of `compress` on a trained example.

Run: python benchmarks/compression.py [images|text|table] [FILE]
"""

import sys

import workbench as wb

name, *saved = sys.argv[1:] or ["images"]
with wb.example(name) as bench:
    bench.fit()
    found = bench.compress()
    for path in saved:
        bench.save(path)
print(found, end="\n\n")
whole, best, narrow = found["litert_float32"], found.recommended, found["pruned_structured"]
for variant in (found[name] for name in ("litert_int8_dynamic", "litert_int8_full", "litert_int4")):
    if variant.status == "ok":
        print(
            f"{variant.name}: {whole.size / variant.size:.2f} × smaller, loses"
            f" {100 * variant.drop:.1f} points"
        )
if narrow.status == whole.status == "ok":
    print(
        f"pruned_structured: {whole.latency / narrow.latency:.2f} × faster at a batch of 1,",
        end=" ",
    )
    print(
        f"{narrow.throughput / whole.throughput:.2f} × at {found.batch_size}, loses"
        f" {100 * narrow.drop:.1f} points"
    )
print(
    f"recommended: {best.name}, {found['tf_function'].latency / best.latency:.1f} × faster than"
    " tf_function"
)
print(f"the whole table: {found.seconds:.0f} s")
