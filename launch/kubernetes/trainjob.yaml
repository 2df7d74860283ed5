# Synchronous training under Kubeflow Trainer v2. The runtime describes the pods, and can serve many
# jobs. torchrun reads the PET_* variables that the controller gives each pod.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: torchest
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      # A failed pod fails the Job, and the JobSet then makes all pods again. torchrun exits with 1
      # whatever stopped its workers, so an error in the job is retried too.
      failurePolicy: {maxRestarts: 10}
      replicatedJobs:
        - name: node  # the controller looks for this name, and for the label below
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0
              template:
                metadata:
                  annotations:
                    sidecar.istio.io/inject: "false"
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 120  # more than TORCH_ELASTIC_SHUTDOWN_TIMEOUT
                  securityContext:
                    runAsNonRoot: true
                    runAsUser: 1000
                    fsGroup: 1000
                  containers:
                    - name: node  # and for this name
                      image: torchest:0.2.0
                      env:  # the seconds that torchrun gives its workers to save
                        - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "100"}
                      volumeMounts:
                        - {name: runs, mountPath: /runs}
                        - {name: shared-memory, mountPath: /dev/shm}
                  volumes:
                    - name: runs
                      persistentVolumeClaim: {claimName: torchest-runs}
                    - name: shared-memory  # for NCCL and DataLoader workers
                      emptyDir: {medium: Memory}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: digits-trainjob
spec:
  runtimeRef: {kind: TrainingRuntime, name: torchest}
  trainer:
    numNodes: 2
    numProcPerNode: 2  # with GPUs: as many as the limit for nvidia.com/gpu
    command: [torchrun, -m, torchest, run, digits.yaml, strategy=auto,
              run.max_restarts_without_progress=10, run.model_dir=/runs/digits-trainjob]
    resourcesPerNode:
      requests: {cpu: "2", memory: 4Gi}
