# From the repository's root: roving run -f examples/kubeflow/tfjob.yaml
# In containers, add --ship: the image has TensorFlow, but not this example.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: parameter-server
spec:
  runPolicy:
    activeDeadlineSeconds: 1800
  tfReplicaSpecs:
    Chief:
      template: &pod
        spec:
          containers:
            - name: tensorflow
              image: tensorflow/tensorflow:2.18.0
              command: [python, examples/roles/tf_parameter_server.py]
    Worker:
      replicas: 2
      template: *pod
    PS:
      template: *pod
