//! Running calls that the package has described as tuples.

use std::{
    ptr,
    sync::{Arc, Mutex, PoisonError},
};

use allfold::{
    DataType, Error, F8E4M3, F8E5M2, bf16, f16,
    raw::{self, Block, Call, Kind, Memory, Operator, Scalar, Stream, UnevenCall},
};
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::{
    communicator::Communicator,
    error::{exception, interruptible},
};

/// The communicator, kind, input, output, count, element type, operator, scalar, root or peer, and
/// the stream if the buffers are on a GPU. Input and output are addresses, or in an uneven call lists
/// of an address and a count for each block. `Call` in `_native.pyi` is the same.
type Description<'py> = (
    Bound<'py, Communicator>,
    usize,
    Bound<'py, PyAny>,
    Bound<'py, PyAny>,
    usize,
    u32,
    u32,
    Option<Bound<'py, PyAny>>,
    u32,
    Option<usize>,
);

/// A call, with the lists that it points to if it is uneven.
type Translated = (Arc<allfold::Communicator>, Call, Memory, Option<Box<UnevenCall>>);

struct Batch(Vec<Translated>);

// SAFETY: a call's addresses are plain numbers until it runs, and mean the same on any thread.
unsafe impl Send for Batch {}

impl Batch {
    fn new(calls: Vec<Description<'_>>) -> PyResult<Self> {
        calls.into_iter().map(translate).collect::<PyResult<_>>().map(Self)
    }

    /// # Safety
    /// This batch and the buffers outlive the request, and those have the lengths that their
    /// calls need.
    unsafe fn start(&self) -> allfold::Result<raw::Request> {
        // SAFETY: the caller's promise.
        unsafe { raw::start(&self.calls()) }
    }

    fn calls(&self) -> Vec<(&allfold::Communicator, Call, Memory)> {
        self.0.iter().map(|(on, call, memory, _)| (&**on, *call, *memory)).collect()
    }
}

/// Runs host calls to their end, and queues GPU calls. An interrupt drops the request, which
/// aborts its communicators: nothing else would let the buffers go.
#[pyfunction]
pub(crate) fn run(py: Python<'_>, calls: Vec<Description<'_>>) -> PyResult<()> {
    let batch = Batch::new(calls)?;
    interruptible(py, move |interrupt| {
        // SAFETY: the package has checked the lengths, and holds the arrays until this returns.
        let mut request = unsafe { batch.start() }?;
        request.wait(interrupt)
    })
}

/// The seconds that the calls should take. None is made.
#[pyfunction]
pub(crate) fn estimate(py: Python<'_>, calls: Vec<Description<'_>>) -> PyResult<f64> {
    let batch = Batch::new(calls)?;
    // SAFETY: the batch holds the lists of its uneven calls.
    interruptible(py, move |_| Ok(unsafe { raw::estimate(&batch.calls()) }?.as_secs_f64()))
}

/// Starts the calls. `owners` are the arrays that they point into.
#[pyfunction]
pub(crate) fn start(
    py: Python<'_>,
    calls: Vec<Description<'_>>,
    owners: Py<PyAny>,
) -> PyResult<Request> {
    let batch = Batch::new(calls)?;
    // SAFETY: the package has checked the lengths, and the arrays are kept beside the request.
    let start = move || Ok((unsafe { batch.start() }?, batch));
    let (started, ended_at_once) = interruptible(py, move |_| {
        start().map(|mut started: (raw::Request, Batch)| {
            // The request keeps any error for the wait.
            let ended = !matches!(started.0.test(), Ok(false));
            (started, ended)
        })
    })?;
    Ok(Request { started: Mutex::new(Some(started)), _owners: owners, ended_at_once })
}

/// Host calls that are under way. The fields drop in order, so the calls end before their arrays go.
#[pyclass(frozen, module = "allfold._native")]
pub(crate) struct Request {
    started: Mutex<Option<(raw::Request, Batch)>>,
    _owners: Py<PyAny>,
    /// Whether the calls needed no waiting, so that `wait` only says how they ended.
    #[pyo3(get)]
    ended_at_once: bool,
}

#[pymethods]
impl Request {
    /// Advances the calls to their end. One thread calls it, once.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let started = self.started.lock().unwrap_or_else(PoisonError::into_inner).take();
        let twice = || exception(py, Error::Internal("a request was waited for twice".into()));
        let started = started.ok_or_else(twice)?;
        interruptible(py, move |interrupt| {
            let mut started = started;
            started.0.wait(interrupt)
        })
    }
}

/// The package gives a stream for buffers on a GPU, and none for those on the host.
pub(crate) fn memory_of(stream: Option<usize>) -> Memory {
    stream.map_or(Memory::Host, |it| Memory::Device(Stream(ptr::with_exposed_provenance_mut(it))))
}

fn translate(call: Description<'_>) -> PyResult<Translated> {
    let (communicator, kind, input, output, count, data_type, operator, scalar, rank, stream) =
        call;
    let unknown = || PyValueError::new_err("unknown code for a kind, element type or operator");
    let data_type = DataType::from_code(data_type).ok_or_else(unknown)?;
    let call = Call {
        kind: *Kind::ALL.get(kind).ok_or_else(unknown)?,
        input: ptr::null(),
        output: ptr::null_mut(),
        count,
        data_type,
        operator: Operator::from_code(operator).ok_or_else(unknown)?,
        scalar: scalar.map_or(Ok(Scalar::UNUSED), |number| encode(&number, data_type))?,
        rank,
    };

    let (py, memory) = (communicator.py(), memory_of(stream));
    let communicator = communicator.get().get(py)?;
    if call.kind.is_uneven() {
        let uneven = UnevenCall::new(&communicator, &call, [blocks(&input)?, blocks(&output)?]);
        let uneven = Box::new(uneven.map_err(|error| exception(py, error))?);
        return Ok((communicator, uneven.call(), memory, Some(uneven)));
    }
    let input = ptr::with_exposed_provenance(input.extract()?);
    let output = ptr::with_exposed_provenance_mut(output.extract()?);
    Ok((communicator, Call { input, output, ..call }, memory, None))
}

fn blocks(list: &Bound<'_, PyAny>) -> PyResult<Vec<Block>> {
    let block =
        |(address, count)| Block { start: ptr::with_exposed_provenance_mut(address), count };
    Ok(list.extract::<Vec<(usize, usize)>>()?.into_iter().map(block).collect())
}

/// `number` as one element. An integer type takes only integers that it can hold.
fn encode(number: &Bound<'_, PyAny>, data_type: DataType) -> PyResult<Scalar> {
    fn padded<const N: usize>(element: [u8; N]) -> Scalar {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(&element);
        Scalar::Value(bytes)
    }
    let encode = || -> PyResult<Scalar> {
        Ok(match data_type {
            DataType::Int8 => padded(number.extract::<i8>()?.to_ne_bytes()),
            DataType::Uint8 => padded(number.extract::<u8>()?.to_ne_bytes()),
            DataType::Int16 => padded(number.extract::<i16>()?.to_ne_bytes()),
            DataType::Uint16 => padded(number.extract::<u16>()?.to_ne_bytes()),
            DataType::Bool => padded([number.is_truthy()?.into()]),
            DataType::Int32 => padded(number.extract::<i32>()?.to_ne_bytes()),
            DataType::Uint32 => padded(number.extract::<u32>()?.to_ne_bytes()),
            DataType::Int64 => padded(number.extract::<i64>()?.to_ne_bytes()),
            DataType::Uint64 => padded(number.extract::<u64>()?.to_ne_bytes()),
            DataType::Float16 => padded(f16::from_f64(number.extract()?).to_ne_bytes()),
            DataType::Float32 => padded(number.extract::<f32>()?.to_ne_bytes()),
            DataType::Float64 => padded(number.extract::<f64>()?.to_ne_bytes()),
            DataType::Bfloat16 => padded(bf16::from_f64(number.extract()?).to_ne_bytes()),
            DataType::Float8E4M3 => padded([F8E4M3::from_f32(number.extract()?).0]),
            DataType::Float8E5M2 => padded([F8E5M2::from_f32(number.extract()?).0]),
        })
    };
    encode().map_err(|_| {
        let text = format!("the scale is {number}, which is not a value of {data_type}");
        exception(number.py(), Error::InvalidArgument(text))
    })
}
