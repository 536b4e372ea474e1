"""itk-elastix with the settings of SynthRAD2025's preprocessing, and a 10 mm grid. Needs `pip install itk-elastix`.

python benchmarks/elastix_peer.py CBCT_FILE CT_FILE OUT
"""

import sys
from pathlib import Path

import itk

SHARED = {
    "Optimizer": "AdaptiveStochasticGradientDescent",
    "FixedImagePyramid": "FixedRecursiveImagePyramid",
    "MovingImagePyramid": "MovingRecursiveImagePyramid",
    "ImageSampler": "Grid",
    "HowToCombineTransforms": "Compose",
    "RequiredRatioOfValidSamples": "0.05",
    "DefaultPixelValue": "-1000",
}
RIGID = {
    "Registration": "MultiResolutionRegistration",
    "Transform": "EulerTransform",
    "Metric": "AdvancedMattesMutualInformation",
    "Interpolator": "LinearInterpolator",
    "AutomaticScalesEstimation": "true",
    "AutomaticTransformInitialization": "true",
    "AutomaticTransformInitializationMethod": "CenterOfGravity",
    "NumberOfHistogramBins": "32",
    "NumberOfResolutions": "4",
    "MaximumNumberOfIterations": "1000 1000 500 500",
    "SampleGridSpacing": "4 4 4 2",
    "WriteResultImage": "false",
}
BSPLINE = {
    "Registration": "MultiMetricMultiResolutionRegistration",
    "Transform": "BSplineTransform",
    "Metric": "AdvancedMattesMutualInformation TransformBendingEnergyPenalty TransformRigidityPenalty",
    "Metric0Weight": "1",
    "Metric1Weight": "10",
    "Metric2Weight": "0.5",
    "Interpolator": "BSplineInterpolator",
    "BSplineInterpolationOrder": "3",
    "FinalGridSpacingInPhysicalUnits": "10",
    "NumberOfHistogramBins": "100",
    "NumberOfResolutions": "3",
    "MaximumNumberOfIterations": "500 200 100",
    "SampleGridSpacing": "4 2 2",
}


def main(cbct: str, ct: str, out: str) -> None:
    settings = itk.ParameterObject.New()
    for stage in (RIGID, BSPLINE):
        settings.AddParameterMap({name: words.split() for name, words in (SHARED | stage).items()})
    Path(out).mkdir(exist_ok=True)
    images = (itk.imread(path, itk.F) for path in (cbct, ct))
    moved, _ = itk.elastix_registration_method(*images, parameter_object=settings, output_directory=out)
    itk.imwrite(moved, str(Path(out, "ct_on_cbct.nii.gz")))


if __name__ == "__main__":
    main(*sys.argv[1:])
