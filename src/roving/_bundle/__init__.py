"""Getting code and packages to jobs, and their files back.

- What changes often travels in a code `bundle`. `snapshot` and `packages` choose its files,
  `credentials` says what must stay out, and `library` adds Roving itself. On a shared disk,
  `freezing` unpacks it beside the run. `chooser` judges the files that change later.
- What seldom changes is installed. `requirements` and `pyproject` read what the project needs,
  `environment` turns that into the installer's files, and `recipe` and `images` build an image.
- `programs` builds the scripts that run in a job before any of this is there.
- `merging` puts the files that come back into the user's folder. `user_files` opens the files there
  without releasing the program's locks on them.
"""
