"""The run folder: plain files that outlive a driver. docs/run-folder.md is the specification."""
