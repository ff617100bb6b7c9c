# Needs KubeRay 1.5.1 or later, for authOptions.
# Set the two images, then:  kubectl apply -f clusters/kuberay/rayjob.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: distopt-runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 50Gi
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distopt
spec:
  entrypoint: distopt train data=fashion-mnist device=cuda seconds=600 out=/runs/first --resume
  # Each retry gets a new cluster, which goes on from the last checkpoint on the volume.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      # The job server needs the token, and is reachable only inside Kubernetes.
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          securityContext:
            fsGroup: 1000
          containers:
            - name: head
              image: YOUR_IMAGE
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            - name: runs
              persistentVolumeClaim:
                claimName: distopt-runs
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR_IMAGE
                resources:
                  # Limits are also the requests. These fit a one-GPU node of 4 cores and 16 GB,
                  # of which Kubernetes keeps a part for itself.
                  limits: {cpu: "3", memory: 11Gi, nvidia.com/gpu: "1"}
