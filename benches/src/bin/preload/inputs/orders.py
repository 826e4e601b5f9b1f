"""For Python: records to JSON and back, grouped and sorted, and a module compiled."""

import argparse
import ast
import inspect
import json
import random
import zlib

random.seed(1)
for _ in range(3):
    orders = [
        {
            "customer": f"c{random.randrange(3000)}",
            "note": "n" * int(2 ** random.uniform(3, 12)),
            "items": list(range(random.randrange(100))),
        }
        for _ in range(10_000)
    ]
    by_customer: dict[str, list[str]] = {}
    for order in json.loads(json.dumps(orders)):
        by_customer.setdefault(order["customer"], []).append(order["note"].upper())
    report = "\n".join(",".join(notes) for _, notes in sorted(by_customer.items()))
    tree = ast.parse(inspect.getsource(argparse))
    print(zlib.crc32(report.encode()), len(compile(tree, "argparse", "exec").co_consts))
