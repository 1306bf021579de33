//! The Python binding. `pydist/_native.pyi` has its types, and says what each call does.
//!
//! Each function converts its arguments, releases the GIL with `detach` unless its work is short,
//! calls the algorithm, and converts the result. An `Error` becomes a `PydistError`. Memory arrives
//! as arrays and never as addresses, so its size is always known.

use numpy::prelude::*;
use numpy::{
    PyArray1, PyArray2, PyReadonlyArray1, PyReadonlyArray2, PyReadonlyArray3, PyReadwriteArray1,
    PyReadwriteArray2,
};
use pyo3::prelude::*;

use crate::copy::convert::Weights;
use crate::copy::engine::{Buffer, CopyOptions};
use crate::error::{Error, Result, ensure};
use crate::matrix::Matrix;
use crate::plan::shipments::{BoxTable, Job};

pyo3::import_exception!(pydist.core.errors, PydistError);

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        PydistError::new_err(error.0)
    }
}

type InputTable<'py> = PyReadonlyArray2<'py, i64>;
type OutputTable<'py> = Bound<'py, PyArray2<i64>>;
type InputPositions<'py> = PyReadonlyArray1<'py, u32>;
type OutputPositions<'py> = Bound<'py, PyArray1<u32>>;
type Sizes<'py> = PyReadonlyArray1<'py, usize>;
/// Memory that becomes a `Buffer`. It is not borrowed, since several arrays may share it.
type Bytes<'py> = Bound<'py, PyArray1<u8>>;
type Factor<'py> = PyReadonlyArray3<'py, f32>;
type Page<'py> = PyReadwriteArray1<'py, u8>;

fn matrix<'a>(table: &'a InputTable) -> Result<Matrix<'a>> {
    ensure!(table.is_c_contiguous(), "a table must be C-contiguous");
    let numbers = table.as_slice().map_err(|error| Error(error.to_string()))?;
    Matrix::new(numbers, table.shape()[1])
}

/// A table of `N` columns of sizes and offsets.
fn size_rows<const N: usize>(table: &InputTable) -> Result<Vec<[usize; N]>> {
    let numbers = table.as_slice().map_err(|error| Error(error.to_string()))?;
    ensure!(table.is_c_contiguous() && table.shape()[1] == N, "a table needs {N} columns");
    ensure!(numbers.iter().all(|&number| number >= 0), "a size is negative");
    Ok(numbers.as_chunks::<N>().0.iter().map(|row| row.map(|number| number as usize)).collect())
}

fn output_table(py: Python<'_>, numbers: Vec<i64>, width: usize) -> PyResult<OutputTable<'_>> {
    let rows = numbers.len() / width;
    PyArray1::from_vec(py, numbers).reshape([rows, width])
}

fn output_rows<const N: usize>(py: Python<'_>, rows: Vec<[i64; N]>) -> PyResult<OutputTable<'_>> {
    output_table(py, rows.into_flattened(), N)
}

/// The caller keeps `array` alive for as long as it uses the buffer.
fn buffer(array: &Bytes) -> Result<Buffer> {
    ensure!(array.is_c_contiguous(), "a buffer must be contiguous");
    // SAFETY: the array is alive and contiguous, so its flags and its `len` bytes are valid.
    unsafe {
        let flags = (*array.as_array_ptr()).fields.flags;
        let writable = flags & numpy::npyffi::NPY_ARRAY_WRITEABLE != 0;
        Ok(Buffer::new(array.data(), array.len(), writable))
    }
}

/// A `BoxTable`'s fields in order.
type PyBoxTable<'py> = (Vec<Vec<usize>>, InputTable<'py>);

fn box_table<'a>((groups, pieces): &'a PyBoxTable) -> Result<BoxTable<'a>> {
    Ok(BoxTable { groups: groups.clone(), pieces: matrix(pieces)? })
}

/// A `Job`'s fields in order, with its nodes and any devices as the rows of one table.
#[derive(FromPyObject)]
struct PyJob<'py>(
    PyBoxTable<'py>,
    PyBoxTable<'py>,
    InputTable<'py>,
    Vec<String>,
    InputTable<'py>,
    u64,
);

impl PyJob<'_> {
    fn borrow(&self) -> Result<Job<'_>> {
        let Self(src, dst, wants, names, locations, wave_bytes) = self;
        let src = box_table(src)?;
        let dst = box_table(dst)?;
        let wants = matrix(wants)?;
        let mut locations = matrix(locations)?.rows();
        let nodes = locations.next().unwrap_or_default();
        let devices = locations.next();
        Ok(Job { src, dst, wants, names, nodes, devices, wave_bytes: *wave_bytes })
    }
}

#[pymodule]
mod _native {
    use super::*;
    use crate::copy::{fp8, intervals, low_rank, table};
    use crate::delta::codec::{self, WordFormat};
    use crate::plan::legs::{Hop, Legs};
    use crate::plan::traffic::Traffic;
    use crate::plan::{boxes, proof};
    use crate::{blocks, counter, delta};

    // Planning.

    #[pyfunction]
    fn cut_ranges<'py>(py: Python<'py>, ranges: InputTable) -> PyResult<OutputTable<'py>> {
        let ranges = matrix(&ranges)?;
        let (boxes, width) = py.detach(|| boxes::cut(ranges))?;
        output_table(py, boxes, width)
    }

    #[pyfunction]
    fn first_fault(
        py: Python,
        writes: InputTable,
        sizes: Option<Vec<i64>>,
    ) -> PyResult<Option<proof::Fault>> {
        let writes = matrix(&writes)?;
        Ok(py.detach(|| proof::first_fault(writes, sizes.as_deref()))?)
    }

    #[pyfunction]
    fn legs<'py>(py: Python<'py>, job: PyJob, rank: usize) -> PyResult<[OutputTable<'py>; 2]> {
        let job = job.borrow()?;
        let legs = py.detach(|| Legs::new(&job, rank))?;
        let boxes = output_table(py, legs.boxes, legs.width)?;
        let hops = output_rows(py, legs.hops.into_iter().map(Hop::row).collect())?;
        Ok([boxes, hops])
    }

    #[pyfunction]
    fn traffic<'py>(
        py: Python<'py>,
        job: PyJob,
        most_links: usize,
    ) -> PyResult<(OutputTable<'py>, OutputTable<'py>, usize, Option<[i64; 3]>)> {
        let job = job.borrow()?;
        let traffic = py.detach(|| Traffic::new(&job, most_links))?;
        let loads = output_rows(py, traffic.loads)?;
        let links = output_rows(py, traffic.links)?;
        Ok((loads, links, traffic.link_count, traffic.busiest))
    }

    // Checksums.

    #[pyfunction]
    fn digest(py: Python, words: PyReadonlyArray1<u8>, unit: usize, first: u64) -> PyResult<u64> {
        let words = words.as_slice()?;
        Ok(py.detach(|| crate::digest::digest(words, unit, first))?)
    }

    #[pyfunction]
    fn digests<'py>(
        of: PyRef<'py, Buffers>,
        spans: InputTable,
        unit: usize,
        threads: usize,
    ) -> PyResult<Bound<'py, PyArray1<u64>>> {
        let py = of.py();
        let buffers = &of.buffers;
        let spans = size_rows(&spans)?;
        let sums = py.detach(|| crate::digest::digests(buffers, &spans, unit, threads))?;
        Ok(PyArray1::from_vec(py, sums))
    }

    #[pyfunction]
    fn block_digests<'py>(
        file: Bytes<'py>,
        block_bytes: usize,
        numbers: Sizes,
        seed: u64,
        threads: usize,
    ) -> PyResult<Bound<'py, PyArray1<u64>>> {
        let py = file.py();
        let file = buffer(&file)?;
        let numbers = numbers.as_slice()?;
        let digests =
            py.detach(|| blocks::block_digests(&file, block_bytes, numbers, seed, threads))?;
        Ok(PyArray1::from_vec(py, digests))
    }

    // Adapters.

    #[pyfunction]
    fn add_products(
        py: Python,
        updates: Vec<(Bytes, Bytes, Factor, Factor)>,
        dtype: &str,
        threads: usize,
    ) -> PyResult<()> {
        let mut borrowed = Vec::new();
        for (old, new, left, right) in &updates {
            if !left.is_c_contiguous() || !right.is_c_contiguous() {
                return Err(Error("a factor must be C-contiguous".into()).into());
            }
            borrowed.push(low_rank::Update {
                old: buffer(old)?,
                new: buffer(new)?,
                left: left.as_slice()?,
                right: right.as_slice()?,
                sizes: [left.shape()[0], left.shape()[1], right.shape()[2], left.shape()[2]],
            });
        }
        Ok(py.detach(|| low_rank::add_products(&borrowed, dtype, threads))?)
    }

    // Patches.

    #[pyfunction]
    fn make_patch<'py>(
        py: Python<'py>,
        mut old: Page,
        mut new: Page,
        form: WordFormat,
    ) -> PyResult<(Option<Vec<u8>>, usize, OutputPositions<'py>)> {
        let old = old.as_slice_mut()?;
        let new = new.as_slice_mut()?;
        let (patch, count, positions) = py.detach(|| codec::encode(old, new, form, usize::MAX))?;
        Ok((patch, count, PyArray1::from_vec(py, positions)))
    }

    #[pyfunction]
    fn apply_patch<'py>(
        py: Python<'py>,
        mut words: Page,
        patch: &[u8],
        form: WordFormat,
    ) -> PyResult<OutputPositions<'py>> {
        let words = words.as_slice_mut()?;
        let positions = py.detach(|| codec::decode(words, patch, form, usize::MAX))?;
        Ok(PyArray1::from_vec(py, positions))
    }

    #[pyfunction]
    fn make_records(
        held: Bytes,
        new: Bytes,
        pages: InputTable,
        form: WordFormat,
        threads: usize,
    ) -> PyResult<Vec<Vec<u8>>> {
        let py = held.py();
        let [held, new] = [buffer(&held)?, buffer(&new)?];
        let pages = size_rows(&pages)?;
        Ok(py.detach(|| delta::records::make(&held, &new, &pages, form, threads))?)
    }

    #[pyfunction]
    fn apply_records(
        held: Bytes,
        records: PyReadonlyArray1<u8>,
        tensors: InputTable,
        form: WordFormat,
        threads: usize,
    ) -> PyResult<Vec<bool>> {
        let py = held.py();
        let held = buffer(&held)?;
        let records = records.as_slice()?;
        let tensors = size_rows(&tensors)?;
        Ok(py.detach(|| delta::records::apply(&held, records, &tensors, form, threads))?)
    }

    #[pyfunction]
    fn locate<'py>(
        py: Python<'py>,
        views: InputTable,
        positions: InputPositions,
        word: usize,
        sizes: Sizes,
    ) -> PyResult<OutputTable<'py>> {
        let views = matrix(&views)?;
        let positions = positions.as_slice()?;
        let sizes = sizes.as_slice()?;
        let locations = py.detach(|| delta::scatter::locate(views, positions, word, sizes))?;
        output_table(py, locations, 2)
    }

    #[pyfunction]
    fn scatter(
        views: InputTable,
        positions: InputPositions,
        values: PyReadonlyArray1<u8>,
        to: PyRef<Buffers>,
    ) -> PyResult<()> {
        let views = matrix(&views)?;
        let positions = positions.as_slice()?;
        let values = values.as_slice()?;
        let buffers = &to.buffers[..];
        Ok(to.py().detach(|| delta::scatter::scatter(views, positions, values, buffers))?)
    }

    // Counters in shared memory.

    #[pyfunction]
    fn publish(counter: Bytes, value: u64) -> PyResult<()> {
        Ok(counter::publish(&buffer(&counter)?, value)?)
    }

    #[pyfunction]
    fn reaches(py: Python, counter: Bytes, value: u64, milliseconds: u8) -> PyResult<bool> {
        let timeout = std::time::Duration::from_millis(milliseconds.into());
        let counter = buffer(&counter)?;
        Ok(py.detach(|| counter::reaches(&counter, value, timeout))?)
    }

    // Intervals.

    #[pyfunction]
    fn merge(py: Python, pairs: InputTable, out: Bound<PyArray2<i64>>) -> PyResult<usize> {
        let mut out: PyReadwriteArray2<i64> = out.try_readwrite()?;
        let pairs = matrix(&pairs)?.pairs()?;
        let (out, _) = out.as_slice_mut()?.as_chunks_mut();
        Ok(py.detach(|| intervals::merge(pairs, out))?)
    }

    #[pyclass(frozen)]
    struct Intervals(intervals::Intervals);

    #[pymethods]
    impl Intervals {
        #[new]
        fn new(py: Python, pairs: InputTable) -> PyResult<Self> {
            let pairs = matrix(&pairs)?.pairs()?;
            Ok(Self(py.detach(|| intervals::Intervals::new(pairs))?))
        }

        #[getter]
        fn numel(&self) -> u64 {
            self.0.numel()
        }

        fn rows<'py>(&self, py: Python<'py>) -> PyResult<OutputTable<'py>> {
            let numbers = self.0.rows.iter().flatten().map(|&number| number as i64);
            output_table(py, numbers.collect(), 2)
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
            manner: CopyOptions,
        ) -> PyResult<()> {
            let py = flat.py();
            let flat = buffer(&flat)?;
            let packed = buffer(&packed)?;
            Ok(py.detach(|| self.0.copy(&flat, &packed, itemsize, scatter, manner))?)
        }
    }

    // Strided copies.

    #[pyclass(frozen)]
    struct Buffers {
        buffers: Vec<Buffer>,
        /// The objects that keep the buffers' memory alive.
        _owners: Vec<Py<PyAny>>,
    }

    #[pymethods]
    impl Buffers {
        #[new]
        fn new(arrays: Vec<Bytes>) -> PyResult<Self> {
            let buffers = arrays.iter().map(buffer).collect::<Result<_>>()?;
            let owners = arrays.into_iter().map(|array| array.into_any().unbind()).collect();
            Ok(Self { buffers, _owners: owners })
        }

        #[staticmethod]
        fn joined(parts: Vec<(Py<Self>, usize)>, tails: InputTable) -> PyResult<Self> {
            let mut buffers = vec![];
            for (part, count) in &parts {
                let taken = part.get().buffers.iter().take(*count);
                buffers.extend(taken.map(|buffer| buffer.tail(0)));
            }
            for &[number, offset] in matrix(&tails)?.pairs()? {
                let Some(whole) = buffers.get(number as usize) else {
                    return Err(Error(format!("there is no buffer {number}")).into());
                };
                buffers.push(whole.tail(offset as usize));
            }
            let owners = parts.into_iter().map(|(part, _)| part.into_any()).collect();
            Ok(Self { buffers, _owners: owners })
        }
    }

    /// The source's buffers and the destination's.
    type Sides<'py> = [PyRef<'py, Buffers>; 2];

    fn buffers_of<'a>(sides: &'a Sides) -> [&'a [Buffer]; 2] {
        sides.each_ref().map(|side| &side.buffers[..])
    }

    #[pyclass(frozen)]
    struct Table(table::Table);

    #[pymethods]
    impl Table {
        #[new]
        fn new(py: Python, src: InputTable, dst: InputTable, units: [u64; 2]) -> PyResult<Self> {
            let src = matrix(&src)?;
            let dst = matrix(&dst)?;
            Ok(Self(py.detach(|| table::Table::new(src, dst, units))?))
        }

        fn rows<'py>(&self, py: Python<'py>) -> PyResult<OutputTable<'py>> {
            let numbers = self.0.rows.iter().flat_map(table::Row::columns);
            output_table(py, numbers.map(|number| number as i64).collect(), table::Row::WIDTH)
        }

        fn check(&self, src_sizes: Sizes, dst_sizes: Sizes) -> PyResult<()> {
            Ok(self.0.check(src_sizes.as_slice()?, dst_sizes.as_slice()?)?)
        }

        fn copy(&self, sides: Sides, part: (u64, u64), manner: CopyOptions) -> PyResult<()> {
            let py = sides[0].py();
            let sides = buffers_of(&sides);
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
            let py = sides[0].py();
            let sides = buffers_of(&sides);
            let dtypes = dtypes.each_ref().map(String::as_str);
            Ok(py.detach(|| self.0.convert(sides, part.0..part.1, dtypes, weights, threads))?)
        }
    }

    // Block FP8.

    #[pyfunction]
    fn largest(py: Python, values: Bytes, dtype: &str, threads: usize) -> PyResult<f32> {
        let values = buffer(&values)?;
        Ok(py.detach(|| fp8::largest(&values, dtype, threads))?)
    }

    #[pyclass(frozen)]
    struct Sheets(fp8::Sheets);

    #[pymethods]
    impl Sheets {
        #[new]
        fn new(rows: InputTable, block: [usize; 2]) -> PyResult<Self> {
            Ok(Self(fp8::Sheets::new(matrix(&rows)?, block)?))
        }

        fn check(&self, sizes: [Sizes; 2], units: [u8; 2], bins: usize) -> PyResult<()> {
            let size_of = |side: usize, buffer| sizes[side].get(buffer).copied().unwrap_or(0);
            Ok(self.0.check(units.map(usize::from), bins, size_of)?)
        }

        fn run(
            &self,
            sides: Sides,
            bins: Bytes,
            dtypes: [String; 2],
            threads: usize,
        ) -> PyResult<()> {
            let py = bins.py();
            let sides = buffers_of(&sides);
            let bins = buffer(&bins)?;
            let dtypes = dtypes.each_ref().map(String::as_str);
            Ok(py.detach(|| self.0.run(sides, &bins, dtypes, threads))?)
        }
    }
}
