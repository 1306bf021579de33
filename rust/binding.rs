//! Convert, release the GIL, call, map the error. Memory arrives as arrays, never as addresses.

use numpy::prelude::*;
use numpy::{PyArray1, PyArray2, PyReadonlyArray1, PyReadonlyArray2, PyReadwriteArray2};
use pyo3::prelude::*;

use crate::copy::convert::Weights;
use crate::copy::engine::{Buffer, Manner};
use crate::error::{Error, Result, ensure};
use crate::matrix::Matrix;
use crate::plan::shipments::Job;

pyo3::import_exception!(pydist.core.errors, PydistError);

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        PydistError::new_err(error.0)
    }
}

type Rows<'py> = PyReadonlyArray2<'py, i64>;
type Sizes<'py> = PyReadonlyArray1<'py, usize>;
type BoxTable<'py> = (Vec<Vec<usize>>, Rows<'py>);
type Bytes<'py> = Bound<'py, PyArray1<u8>>;
type Array<'py> = Bound<'py, PyArray2<i64>>;
type Output<'py> = PyResult<Array<'py>>;

fn matrix<'a>(rows: &'a Rows) -> Result<Matrix<'a>> {
    ensure!(rows.is_c_contiguous(), "a table must be C-contiguous");
    Matrix::new(rows.as_slice().map_err(|error| Error(error.to_string()))?, rows.shape()[1])
}

/// A `Job`'s fields in order, with its nodes and any devices as the rows of one table.
#[derive(FromPyObject)]
struct Arguments<'py>(BoxTable<'py>, BoxTable<'py>, Rows<'py>, Vec<String>, Rows<'py>, u64);

impl Arguments<'_> {
    fn borrow(&self) -> Result<Job<'_>> {
        let Self(src, dst, wants, names, places, wave_bytes) = self;
        let (src, dst) = ((src.0.clone(), matrix(&src.1)?), (dst.0.clone(), matrix(&dst.1)?));
        let (wants, mut places) = (matrix(wants)?, matrix(places)?.rows());
        let (nodes, devices) = (places.next().unwrap_or_default(), places.next());
        Ok(Job { src, dst, wants, names, nodes, devices, wave_bytes: *wave_bytes })
    }
}

fn output(py: Python<'_>, (data, width): (Vec<i64>, usize)) -> Output<'_> {
    let rows = data.len() / width;
    PyArray1::from_vec(py, data).reshape([rows, width])
}

/// The caller keeps `array` alive for as long as it uses the buffer.
fn buffer(array: &Bytes) -> Result<Buffer> {
    ensure!(array.is_c_contiguous(), "a buffer must be contiguous");
    // SAFETY: the array is alive and contiguous, so its flags and its `len` bytes are valid.
    unsafe {
        let writable =
            (*array.as_array_ptr()).fields.flags & numpy::npyffi::NPY_ARRAY_WRITEABLE != 0;
        Ok(Buffer::new(array.data(), array.len(), writable))
    }
}

#[pymodule]
mod _native {
    use super::*;
    use crate::blocks;
    use crate::copy::{fp8, intervals, table};
    use crate::counter;
    use crate::delta::codec::{self, Form};
    use crate::plan::legs::Legs;
    use crate::plan::traffic::Traffic;
    use crate::plan::{boxes, proof};

    #[pyfunction]
    fn merge(py: Python, pairs: Rows, out: Bound<PyArray2<i64>>) -> PyResult<usize> {
        let mut out: PyReadwriteArray2<i64> = out.try_readwrite()?;
        let (pairs, out) = (matrix(&pairs)?.pairs()?, out.as_slice_mut()?.as_chunks_mut().0);
        Ok(py.detach(|| intervals::merge(pairs, out))?)
    }

    #[pyfunction]
    fn cut_ranges<'py>(py: Python<'py>, ranges: Rows) -> Output<'py> {
        let ranges = matrix(&ranges)?;
        output(py, py.detach(|| boxes::cut(ranges))?)
    }

    #[pyfunction]
    fn first_fault(
        py: Python,
        writes: Rows,
        sizes: Option<Vec<i64>>,
    ) -> PyResult<Option<proof::Fault>> {
        let writes = matrix(&writes)?;
        Ok(py.detach(|| proof::first_fault(writes, sizes.as_deref()))?)
    }

    #[pyfunction]
    fn legs<'py>(py: Python<'py>, job: Arguments, rank: usize) -> PyResult<[Array<'py>; 2]> {
        let job = job.borrow()?;
        let legs = py.detach(|| Legs::new(&job, rank))?;
        Ok([output(py, (legs.boxes, legs.width))?, output(py, (legs.hops.into_flattened(), 6))?])
    }

    #[pyfunction]
    fn traffic<'py>(
        py: Python<'py>,
        job: Arguments,
        most_links: usize,
    ) -> PyResult<(Array<'py>, Array<'py>, usize, Option<[i64; 3]>)> {
        let job = job.borrow()?;
        let all = py.detach(|| Traffic::new(&job, most_links))?;
        let loads = output(py, (all.loads.into_flattened(), 5))?;
        Ok((loads, output(py, (all.links.into_flattened(), 3))?, all.count, all.busiest))
    }

    #[pyfunction]
    fn digest(py: Python, words: PyReadonlyArray1<u8>, unit: usize, first: u64) -> PyResult<u64> {
        let words = words.as_slice()?;
        Ok(py.detach(|| crate::digest::digest(words, unit, first))?)
    }

    #[pyfunction]
    fn block_digests<'py>(
        file: Bytes<'py>,
        block_bytes: usize,
        numbers: Sizes,
        seed: u64,
        threads: usize,
    ) -> PyResult<Bound<'py, PyArray1<u64>>> {
        let (py, file, numbers) = (file.py(), buffer(&file)?, numbers.as_slice()?);
        let digests =
            py.detach(|| blocks::block_digests(&file, block_bytes, numbers, seed, threads))?;
        Ok(PyArray1::from_vec(py, digests))
    }

    #[pyfunction]
    fn largest(py: Python, values: Bytes, dtype: &str, threads: usize) -> PyResult<f32> {
        let values = buffer(&values)?;
        Ok(py.detach(|| fp8::largest(&values, dtype, threads))?)
    }

    type Page<'py> = numpy::PyReadwriteArray1<'py, u8>;
    type Listed<'py> = Bound<'py, PyArray1<u32>>;
    type Positions<'py> = PyReadonlyArray1<'py, u32>;

    #[pyfunction]
    fn make_patch<'py>(
        py: Python<'py>,
        mut old: Page,
        mut new: Page,
        form: Form,
    ) -> PyResult<(Option<Vec<u8>>, usize, Listed<'py>)> {
        let (old, new) = (old.as_slice_mut()?, new.as_slice_mut()?);
        let (patch, count, positions) = py.detach(|| codec::encode(old, new, form, usize::MAX))?;
        Ok((patch, count, PyArray1::from_vec(py, positions)))
    }

    #[pyfunction]
    fn apply_patch<'py>(
        py: Python<'py>,
        mut words: Page,
        patch: &[u8],
        form: Form,
    ) -> PyResult<Listed<'py>> {
        let words = words.as_slice_mut()?;
        Ok(PyArray1::from_vec(py, py.detach(|| codec::decode(words, patch, form, usize::MAX))?))
    }

    #[pyfunction]
    fn locate<'py>(
        py: Python<'py>,
        views: Rows,
        positions: Positions,
        word: usize,
        sizes: Sizes,
    ) -> Output<'py> {
        let (views, positions, sizes) = (matrix(&views)?, positions.as_slice()?, sizes.as_slice()?);
        let places = py.detach(|| crate::delta::scatter::locate(views, positions, word, sizes))?;
        output(py, (places, 2))
    }

    #[pyfunction]
    fn scatter(
        views: Rows,
        positions: Positions,
        values: PyReadonlyArray1<u8>,
        to: PyRef<Buffers>,
    ) -> PyResult<()> {
        let (views, positions, values) =
            (matrix(&views)?, positions.as_slice()?, values.as_slice()?);
        let buffers = &to.buffers[..];
        Ok(to.py().detach(|| crate::delta::scatter::scatter(views, positions, values, buffers))?)
    }

    #[pyfunction]
    fn publish(counter: Bytes, value: u64) -> PyResult<()> {
        Ok(counter::publish(&buffer(&counter)?, value)?)
    }

    #[pyfunction]
    fn reaches(py: Python, counter: Bytes, value: u64, milliseconds: u8) -> PyResult<bool> {
        let patience = std::time::Duration::from_millis(milliseconds.into());
        let counter = buffer(&counter)?;
        Ok(py.detach(|| counter::reaches(&counter, value, patience))?)
    }

    #[pyclass(frozen)]
    struct Intervals(intervals::Intervals);

    #[pymethods]
    impl Intervals {
        #[new]
        fn new(py: Python, pairs: Rows) -> PyResult<Self> {
            let pairs = matrix(&pairs)?.pairs()?;
            Ok(Self(py.detach(|| intervals::Intervals::new(pairs))?))
        }

        #[getter]
        fn numel(&self) -> u64 {
            self.0.numel()
        }

        fn rows<'py>(&self, py: Python<'py>) -> Output<'py> {
            output(py, (self.0.rows.iter().flatten().map(|&n| n as i64).collect(), 2))
        }

        fn check(&self, py: Python, flat: u64, packed: u64, scatter: bool) -> PyResult<()> {
            Ok(py.detach(|| self.0.check(flat, packed, scatter))?)
        }

        fn copy(
            &self,
            flat: Bytes,
            packed: Bytes,
            itemsize: usize,
            scatter: bool,
            manner: Manner,
        ) -> PyResult<()> {
            let (py, flat, packed) = (flat.py(), buffer(&flat)?, buffer(&packed)?);
            Ok(py.detach(|| self.0.copy(&flat, &packed, itemsize, scatter, manner))?)
        }
    }

    #[pyclass(frozen)]
    struct Buffers {
        buffers: Vec<Buffer>,
        _owners: Vec<Py<PyAny>>,
    }

    #[pymethods]
    impl Buffers {
        #[new]
        fn new(arrays: Vec<Bytes>) -> PyResult<Self> {
            let buffers = arrays.iter().map(buffer).collect::<Result<_>>()?;
            Ok(Self {
                buffers,
                _owners: arrays.into_iter().map(|x| x.into_any().unbind()).collect(),
            })
        }

        /// So many of each part's first buffers, then a tail of one for each (buffer, offset).
        #[staticmethod]
        fn joined(parts: Vec<(Py<Self>, usize)>, tails: Rows) -> PyResult<Self> {
            let firsts = parts.iter().flat_map(|(part, n)| part.get().buffers.iter().take(*n));
            let mut buffers: Vec<_> = firsts.map(|buffer| buffer.tail(0)).collect();
            for &[buffer, offset] in matrix(&tails)?.pairs()? {
                let tail = buffers.get(buffer as usize).map(|whole| whole.tail(offset as usize));
                buffers.push(tail.ok_or_else(|| Error(format!("there is no buffer {buffer}")))?);
            }
            Ok(Self { buffers, _owners: parts.into_iter().map(|x| x.0.into_any()).collect() })
        }
    }

    type Sides<'py> = [PyRef<'py, Buffers>; 2];

    #[pyclass(frozen)]
    struct Sheets(fp8::Sheets);

    #[pymethods]
    impl Sheets {
        #[new]
        fn new(rows: Rows, block: [usize; 2]) -> PyResult<Self> {
            Ok(Self(fp8::Sheets::new(matrix(&rows)?, block)?))
        }

        fn check(&self, sizes: [Sizes; 2], units: [u8; 2], bins: usize) -> PyResult<()> {
            let len = |side: usize, buffer| sizes[side].get(buffer).copied().unwrap_or(0);
            Ok(self.0.check(units.map(usize::from), bins, len)?)
        }

        fn run(
            &self,
            sides: Sides,
            bins: Bytes,
            dtypes: [String; 2],
            threads: usize,
        ) -> PyResult<()> {
            let (py, sides) = (bins.py(), sides.each_ref().map(|side| &side.buffers[..]));
            let (scales, dtypes) = (buffer(&bins)?, dtypes.each_ref().map(String::as_str));
            Ok(py.detach(|| self.0.run(sides, &scales, dtypes, threads))?)
        }
    }

    #[pyclass(frozen)]
    struct Table(table::Table);

    #[pymethods]
    impl Table {
        #[new]
        fn new(py: Python, src: Rows, dst: Rows, units: [u64; 2]) -> PyResult<Self> {
            let (src, dst) = (matrix(&src)?, matrix(&dst)?);
            Ok(Self(py.detach(|| table::Table::new(src, dst, units))?))
        }

        fn rows<'py>(&self, py: Python<'py>) -> Output<'py> {
            let numbers = |row: &table::Row| {
                let (sizes, last) = ([row.run, row.end, row.plane], [row.transposes.into()]);
                [&row.first[..], &row.pitches, &sizes, &row.leaps, &last].concat()
            };
            output(py, (self.0.rows.iter().flat_map(numbers).map(|n| n as i64).collect(), 14))
        }

        fn check(&self, src_sizes: Sizes, dst_sizes: Sizes) -> PyResult<()> {
            Ok(self.0.check(src_sizes.as_slice()?, dst_sizes.as_slice()?)?)
        }

        fn copy(&self, sides: Sides, part: (u64, u64), manner: Manner) -> PyResult<()> {
            let (py, sides) = (sides[0].py(), sides.each_ref().map(|side| &side.buffers[..]));
            Ok(py.detach(|| self.0.copy(sides, part.0..part.1, manner))?)
        }

        fn convert(
            &self,
            sides: Sides,
            part: (u64, u64),
            dtypes: [String; 2],
            weights: Option<Weights>,
            threads: usize,
        ) -> PyResult<()> {
            let (py, sides) = (sides[0].py(), sides.each_ref().map(|side| &side.buffers[..]));
            let dtypes = dtypes.each_ref().map(String::as_str);
            Ok(py.detach(|| self.0.convert(sides, part.0..part.1, dtypes, weights, threads))?)
        }
    }
}
