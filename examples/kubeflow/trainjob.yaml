# From the repository's root: roving run -f examples/kubeflow/trainjob.yaml
# In containers, add --ship: the image has PyTorch, but not this example.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: ddp
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    numNodes: 2
    image: pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime
    command: [torchrun, examples/roles/torch_ddp.py]
