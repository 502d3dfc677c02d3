name: parameter-server
command: [python, tf_parameter_server.py]
roles:
  chief: {}
  worker: {replicas: 2}
  ps: {}
