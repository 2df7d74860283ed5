# Synchronous training. torchrun reads the PET_* variables that the operator gives each pod.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: digits
spec:
  nprocPerNode: "2"  # with GPUs: as many as the container's limit for nvidia.com/gpu
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 10  # ends a job that fails every time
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
          terminationGracePeriodSeconds: 60  # torchrun itself gives its workers 30 s to save
          securityContext:
            runAsNonRoot: true
            fsGroup: 1000
          containers:
            - name: pytorch  # the name that the operator looks for
              image: torchest:0.2.0
              command: [torchrun, -m, torchest, run, digits.yaml, strategy=auto,
                        run.model_dir=/runs/digits]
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
