"""A live run: its processes, the streams between them, and the jobs that they run in.

- The tree: `node` routes streams over a `channel` to a child or a `link` to a job, on the `loop`.
- What travels on it: `loans`, `shares` and `stored` values.
- Starting workers: a `team` makes each `worker` one of its `children`, or places it in a `job`.
- Jobs: `jobs` submits an `invitation` through the `engine`. The job calls the `listener`, takes
  `delivery` of its parcel, and becomes a `supervisor`.
- From outside: the `control` socket, and the `volunteers` that it invites.
"""
