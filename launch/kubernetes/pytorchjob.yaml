# Synchronous training. torchrun reads the PET_* variables that the operator gives each pod.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: digits
spec:
  nprocPerNode: "2"  # with GPUs: as many as the container's limit for nvidia.com/gpu
  runPolicy:
    cleanPodPolicy: Running
    # The sum of all pods' restarts, and one fault restarts every pod: 2 pods times 10 faults.
    backoffLimit: 20
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      # torchrun exits with 1 whatever stopped its workers, which ExitCode would never retry.
      restartPolicy: OnFailure
      template: &pod
        metadata:
          annotations:
            sidecar.istio.io/inject: "false"
        spec:
          terminationGracePeriodSeconds: 120  # more than TORCH_ELASTIC_SHUTDOWN_TIMEOUT
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000  # also for the operator's init container, whose image would be root
            fsGroup: 1000
          containers:
            - name: pytorch  # the name that the operator looks for
              image: torchest:0.2.0
              command: [torchrun, -m, torchest, run, digits.yaml, strategy=auto,
                        run.max_restarts_without_progress=10, run.model_dir=/runs/digits]
              env:  # the seconds that torchrun gives its workers to save
                - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "100"}
              ports:
                - {name: pytorchjob-port, containerPort: 23456}
              resources:
                requests: {cpu: "2", memory: 4Gi}
              volumeMounts:
                - {name: runs, mountPath: /runs}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: torchest-runs}
            - name: shared-memory  # for NCCL and DataLoader workers
              emptyDir: {medium: Memory}
    Worker: {replicas: 1, restartPolicy: OnFailure, template: *pod}
