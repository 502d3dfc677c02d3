# From the repository's root: roving run -f examples/kubeflow/pytorchjob.yaml
# In containers, add --ship: the image has PyTorch, but not this example.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: ddp
spec:
  runPolicy:
    backoffLimit: 2
  pytorchReplicaSpecs:
    Master:
      restartPolicy: OnFailure
      template: &pod
        spec:
          containers:
            - name: pytorch
              image: pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime
              command: [python, examples/roles/torch_ddp.py]
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template: *pod
