# `pre-commit install` turns these on. They are make's targets, so they check what CI checks.
repos:
  - repo: local
    hooks:
      - id: check
        name: make check
        entry: make check
        language: system
        files: '\.(py|toml|md)$'
        pass_filenames: false
      - id: docs
        name: make docs
        entry: make docs
        language: system
        files: '^(docs/|mkdocs\.yml$)'
        pass_filenames: false
