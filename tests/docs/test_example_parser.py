"""The parser that finds the examples for test_examples.py."""

import pytest
from doc_examples import iter_examples

pytestmark = pytest.mark.unit


def test_examples_are_found_in_every_markdown_construct():
    page = """
Run `leakmeter one
--more`, as leakmeter says, and not `leakmeter.two()`.

| a |
|---|
| `leakmeter three` |

- ```console
  $ KEY=1 .venv/bin/leakmeter four 'a b' \\
      --on > file  # leakmeter comment
  cd leakmeter && python -m leakmeter five | less
  ```

```yaml
jobs: {a: {steps: [{run: pip install ./leakmeter}, {run: leakmeter six}]}}
```

```py
seven()
```
"""
    assert [example.text for example in iter_examples(page, "page")] == [
        "one --more",
        "three",
        "four 'a b' --on\nfive",
        "six",
        "seven()\n",
    ]
